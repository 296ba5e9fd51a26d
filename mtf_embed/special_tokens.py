"""The ids that mean the same in every vocabulary."""

PAD_ID = 0
END_ID = 1
UNKNOWN_ID = 2
FIRST_ORDINARY_ID = 3
