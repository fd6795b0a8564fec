"""Runner jobs: GitHub's own runner does the steps, and asks us for its containers."""
