"""Running a user's program as a child that cannot tell it is one."""
