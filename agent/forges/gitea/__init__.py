"""Gitea and Forgejo: we are their runner, and our own executor runs each task."""
