"""The rewriter: from a graph that Dynamo captured to one whose layers are calls of ours.

docs/architecture.md lists the files. Importing any of them imports Dynamo.
"""
