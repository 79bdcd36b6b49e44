"""Runs the micro-batches of a step so that all pass one block before the next is fetched.

Each micro-batch runs the user's own code, forward and backward, in a thread of its own. Only the
one that holds the baton runs, and it hands the baton on where it is about to enter a block. So the
model needs no change, and nothing in it has to be thread-safe.

That order must not show in the result. Each weight gets its gradients in the order of the
micro-batches, each micro-batch has its own random generators, and the baton never passes while the
model's state differs from what it was at the start.
"""
