"""Strings, Arrow arrays and `Text`s as rows of UTF-8."""
