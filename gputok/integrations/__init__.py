"""gputok inside other libraries. Importing gputok imports none of those libraries."""
