"""The work of `loaderd inspect`, in four steps.

surveying  opens the files, and notes what they hold
grouping   finds the patterns that their paths and keys follow
proposing  guesses what a sample is, and writes that as a `snippet` of code
trial      runs that code, and `verdict` says how it went

`report` prints it all. `lexicon` has the words from which the steps guess.
"""
