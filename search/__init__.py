"""The search: Optuna studies, worker processes and measurement."""
