#!/bin/sh
# Runs after a package has been installed or removed.
exec /sbin/ldconfig
