"""The ways from a source to a graph. All else in an export is the same for each."""
