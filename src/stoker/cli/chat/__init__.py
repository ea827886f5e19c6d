"""`stoker run`: from options and input to a reply on the screen."""
