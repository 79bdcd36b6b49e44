"""Each file here is a stage, whose `measure` yields its figures as names and values.

A value with `ratio` and `at_most` or `at_least` is a target. An exception fails the stage.
"""
