"""The first thing to run on an unfamiliar GPU or NPU: is it right, how fast, and in what memory?"""
