"""Running a padded batch on its real tokens alone."""
