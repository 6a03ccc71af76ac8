"""Turn what each slice assigned to a variable into what one device would have assigned."""

import enum
from typing import Any

import tensorflow as tf


class Rule(enum.Enum):
    """How the slices' values of a penalty, or their changes to a variable, combine."""

    SAME = enum.auto()
    MEAN = enum.auto()
    SUM = enum.auto()
    MAX = enum.auto()
    MIN = enum.auto()

    @property
    def adds(self) -> bool:
        return self in (Rule.MEAN, Rule.SUM)


def weight_of(rule: Rule, share: Any) -> Any:
    """What a slice with this share of the rows counts for."""
    return tf.sign(share) if rule is Rule.SUM else share


def contribution(rule: Rule, old: Any, new: Any, share: Any) -> Any:
    if rule.adds:
        return (tf.cast(new, tf.float64) - tf.cast(old, tf.float64)) * weight_of(rule, share)
    return new


def after_change(old: Any, change: Any) -> Any:
    new = tf.cast(old, tf.float64) + change
    return tf.cast(new if old.dtype.is_floating else tf.round(new), old.dtype)


def extreme(rule: Rule, stacked: Any) -> Any:
    numbers = tf.cast(stacked, tf.int32) if stacked.dtype.is_bool else stacked
    reduce = tf.reduce_max if rule is Rule.MAX else tf.reduce_min
    return tf.cast(reduce(numbers, 0), stacked.dtype)
