"""Plans runs, queues jobs, matches them to hosts and keeps their logs."""
