"""The race checker. docs/races.md has its rules.

On each rank, ``recording`` logs what the program touches and how it synchronizes, as ``events``.
A ``link`` carries them to a thread of rank 0, where ``judging`` replays them with vector clocks.
A ``session`` starts and ends all that.
"""
