"""The folders mirror the package. They are packages, so that none hides a library of its name."""
