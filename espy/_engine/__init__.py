"""What runs an action: turns, rollback, listeners, budgets, model calls and tool calls."""
