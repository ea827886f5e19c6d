"""Serves one address, the gateway, in front of many nodes. Both are stoker's own server.

The gateway picks a node (`routing`, `fleet`) and relays the request (`relay`), or asks all nodes
(`broadcast`). Ray Serve only keeps each `node` running (`driver`): it carries no request.
"""
