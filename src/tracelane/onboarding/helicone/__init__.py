"""Migration of a project from Helicone to the gateway. Start at `plan.plan_migration`."""
