"""Works out which part of each value a rank needs, and rewrites a graph to compute only that.

`states` says how a value lies on the ranks of an axis. `rules` gives the `Step` that makes a wanted state
with one operation, `propagation` asks it for every node from the last to the first, and `rewriting`
applies the steps, with `conversions` between a state that is made and another that is wanted.
"""
