"""The files that a job leaves behind: how they are written, read and explained."""
