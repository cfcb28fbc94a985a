"""`mbuild tune`: checks and times each tactic of a GPU target, and stores the winners."""
