"""The exercises of each lab, in a module named `labNN_topic` that defines `EXERCISES`.

Each exercise stands below the functions that check it, in the order of their ids.
"""
