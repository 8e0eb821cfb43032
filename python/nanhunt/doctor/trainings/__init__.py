"""Scripts with one fault, an unsafe `where` that row 2 of step 3 springs.

They are run from a copy, as a user's own code. Given a folder, they use `watch`.
"""
