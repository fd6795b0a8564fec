"""Halts, and the sessions through which people work in a job."""
