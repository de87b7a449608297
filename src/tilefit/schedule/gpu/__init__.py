"""The schedules that all GPU back ends share."""
