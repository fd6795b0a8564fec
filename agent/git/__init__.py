"""Snapshots of a working tree, and mirrors of remote repositories."""
