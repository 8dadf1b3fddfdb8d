/* Declarations for preparing a root on disk. install.c has the overview. */
#pragma once

#include "init.h"

/* disk.c */

/* /.tprof, to which no path leads after the switch. Mounts reach it as the working directory. */
extern int init_folder;
/* In that folder: the disk's root, with nothing mounted in it. */
#define BARE_ROOT "disk"

/* install.c */
void begin_install(const struct settings *settings);
void install_packed_files(void);
void end_install(void);
/* These three take absolute paths, and also serve a root in memory. */
void make_folder(const char *path, int mode);
void make_parents(char *path);
void make_link(const char *path, const char *target);
/* Adds "/name" to a path of `length` bytes, and gives the new length. */
size_t descend(char path[PATH_MAX], size_t length, const char *name);
/* Makes `from` appear at `to`, which is in memory and vacant. */
void bind_entry(const char *from, const char *to);

/* additions.c */

/* Gives false if the disk is read-only. */
bool begin_additions(void);
void note_addition(const char *path);
void end_additions(void);
/* Like `must`, but it leaves the disk as it was found. */
long must_add(long result, const char *path);
/* Removes those of an earlier run. Nothing may be mounted in the root. */
void remove_stale_additions(void);
/* Removes ours, if there are any, along with every mount in the root. */
void remove_additions(void);

/* stand_in.c */
void cover(char folder[PATH_MAX], size_t length);
/* Makes a stand-in for / as read-only as the disk that it covers. */
void seal_root(const char *workdir);
/* Whether the command has since made / writable, and so takes the stand-ins for the disk. */
bool is_seal_broken(void);
