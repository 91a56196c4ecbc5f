"""The rewriter: from a graph that Dynamo captured to one whose layers are calls of ours.

`lowering` turns what we know into ATen calls, and notes the `effects` of the rest. `partition`
cuts out regions, of `layers` and the `pointwise` work around them. `fuse` runs those as a
`program`, and compilers get them as `operators`. Importing any of these imports Dynamo.
"""
