#!/bin/sh
exec floa deploy start "$(dirname "$0")" "$@"
