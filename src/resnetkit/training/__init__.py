"""The one training loop, counted in steps and ignorant of the task, with its schedules and resume state."""
