"""The frozen records that cross the borders between files, steps and workflows."""
