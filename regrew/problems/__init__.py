"""Problems: how to draw samples, and the one surrogate whose derivatives every estimator takes."""
