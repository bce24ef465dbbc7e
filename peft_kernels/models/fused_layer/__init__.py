"""Running a whole transformer layer as the two blocks of `ops/blocks`, where a probe finds that it is their formula."""
