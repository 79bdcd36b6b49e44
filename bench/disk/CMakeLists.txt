# The disk's half of tiers/against_references.py.
file(GENERATE OUTPUT disk_bench CONTENT "#!/bin/sh
exec python3 '${PROJECT_SOURCE_DIR}/bench/tiers/against_references.py' \\
  --build '${PROJECT_BINARY_DIR}' --no-ram --folder . \"$@\"
" FILE_PERMISSIONS OWNER_READ OWNER_WRITE OWNER_EXECUTE)
add_custom_target(disk_bench DEPENDS tierflow-bench)
