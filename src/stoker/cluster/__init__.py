"""Serves one address, the gateway, in front of many nodes. Both are stoker's own server.

The gateway picks a node (`routing`, `fleet`) and relays the request (`relay`), or asks all nodes
(`broadcast`). It keeps the stored `responses` itself. Ray Serve only keeps the nodes running
(`driver`, `replica`): it carries no request.
"""
