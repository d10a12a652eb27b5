"""The built-in actions. Each uses the agent as a user's own action would."""
