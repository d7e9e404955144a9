"""The calls that users write, checked and then timed by the wall clock beside other libraries."""
