"""The records that launchers share, and the decisions that follow from them."""
