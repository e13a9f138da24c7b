"""From pieces to ids: a module for each model, and the tables that they share."""
