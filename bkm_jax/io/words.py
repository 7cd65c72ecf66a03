"""The words in which people write labels and splits."""

PLAIN = {"1": "0", "yes": "no", "true": "false", "positive": "negative", "pos": "neg"}
"""Positive labels, each with its negative, that mean the same wherever they stand."""

PAIRED = {"y": "n", "t": "f", "p": "n", "+": "-"}
"""These do only as a pair: alone, a letter could be a class's initial and a dash a gap."""

CLASSES = {
    "present": "absent",
    "active": "inactive",
    "tumor": "normal",
    "tumour": "normal",
}
"""These are names, which a reader keeps. They still say which class is the positive one."""

SPLITS = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["val", "valid", "validation", "dev", "tune", "tuning"], "validation"),
    **dict.fromkeys(["test", "testing", "holdout", "heldout"], "test"),
}

STAND_INS = {
    *("unknown", "unk", "missing", "unlabeled", "unlabelled", "indeterminate", "discrepancy"),
    *("notavailable", "notapplicable", "notevaluated", "notreported", "notassessed", "notdone"),
    *("notknown", "notspecified", "nottested", "notperformed", "nodata", "pending", "tbd", ""),
}
"""What clinical tables write where they have no label, less any punctuation."""
STAND_IN_CODES = {"-1", "-9", "-99", "-999", "9", "99", "999"}
"""And what they write beside the labels 0 and 1."""
