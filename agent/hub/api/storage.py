"""The routes for caches and artifacts."""

from agent.hub.api.routing import Routes

routes = Routes()
