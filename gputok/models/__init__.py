"""From pieces to ids: a module for each model, and the two schedules that drive them."""
