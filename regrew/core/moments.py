"""Means and variances of pooled samples."""

from regrew.core.types import Array


def pooled(old: tuple[Array, Array], new: tuple[Array, Array], share: Array) -> tuple[Array, Array]:
    """Returns the mean and variance of two sets of samples from each one's, where `new` has `share` of the weight."""
    jump = new[0] - old[0]
    return old[0] + share * jump, (1 - share) * old[1] + share * new[1] + share * (1 - share) * jump**2
