"""Policies in environments: simulators, networks, rollouts and their advantages."""
