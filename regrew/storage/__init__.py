"""Parameters and runs on disk, on orbax. Nothing is pickled."""
