"""Baichuan in plain torch. This is the only code that is saved with a checkpoint.

Transformers' loader for saved code cannot follow sub-packages, so this folder is flat, and its
files import each other as `from .name import ...`.
"""
