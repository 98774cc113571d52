"""Weights as the learner broadcasts them."""

from typing import NamedTuple

from bathyal.agents.base import Arrays


class Weights(NamedTuple):
    version: int  # the learner's update count
    arrays: Arrays
