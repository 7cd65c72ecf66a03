"""The words in which people write labels and splits."""

BINARY_WORDS = {"1": "0", "yes": "no", "true": "false", "positive": "negative", "pos": "neg"}
"""Positive labels, each with its negative, that are unambiguous even without the other."""

BINARY_LETTERS = {"y": "n", "t": "f", "p": "n", "+": "-"}
"""Labels that are binary only as a pair. Alone, a letter could be an initial and a dash missing."""

BINARY_CLASS_NAMES = {
    "present": "absent",
    "active": "inactive",
    "tumor": "normal",
    "tumour": "normal",
}
"""Names of positive classes, each with its negative. Readers keep these as names, not 0 and 1."""

SPLITS = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["val", "valid", "validation", "dev", "tune", "tuning"], "validation"),
    **dict.fromkeys(["test", "testing", "holdout", "heldout"], "test"),
}

PLACEHOLDER_WORDS = {
    *("unknown", "unk", "missing", "unlabeled", "unlabelled", "indeterminate", "discrepancy"),
    *("notavailable", "notapplicable", "notevaluated", "notreported", "notassessed", "notdone"),
    *("notknown", "notspecified", "nottested", "notperformed", "nodata", "pending", "tbd", ""),
}
"""The words that clinical tables write for a missing label, as `name_key` reduces them."""
PLACEHOLDER_CODES = {"-1", "-9", "-99", "-999", "9", "99", "999"}
"""The numbers that stand for a missing label in a column of 0 and 1."""
