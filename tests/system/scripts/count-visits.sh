#!/bin/sh
# A container's application. Each connection adds a row, and is told how many there are.
sqlite3 "$DATABASE" 'pragma synchronous = extra; create table if not exists visits (who); insert into visits values (1)'
echo "$(id -u):$(id -g) $PWD $(sqlite3 "$DATABASE" 'select count(*) from visits')"
