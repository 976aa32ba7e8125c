/* Dumps a C or C++ program's tensors, for `tracediff compare REFERENCE dump`.
 *
 *     TRACEDIFF_DUMP("attention", values, count);     count floats
 *     TRACEDIFF_DUMP_AT("block", layer, values, count);   named block.0, block.1, ...
 *
 * A name that is dumped again is added to, so a loop over tokens makes one tensor. The files go
 * to the folder $TRACEDIFF_DUMP, or else to `dump`. Dump from one thread, and one source file.
 */
#ifndef TRACEDIFF_H
#define TRACEDIFF_H

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#ifdef _WIN32
#include <direct.h>
#define tracediff_mkdir(path) _mkdir(path)
#else
#include <sys/stat.h>
#define tracediff_mkdir(path) mkdir(path, 0777)
#endif

#define TRACEDIFF_DUMP(name, values, count) tracediff_dump(name, -1, values, count, __FILE__, __LINE__)
#define TRACEDIFF_DUMP_AT(name, number, values, count) \
    tracediff_dump(name, number, values, count, __FILE__, __LINE__)

static inline FILE *tracediff_open(const char *name, const char *mode) {
    const char *folder = getenv("TRACEDIFF_DUMP") ? getenv("TRACEDIFF_DUMP") : "dump";
    char path[4096];
    tracediff_mkdir(folder);
    snprintf(path, sizeof path, "%s/%s", folder, name);
    FILE *file = fopen(path, mode);
    if (!file) perror(path), exit(1);
    return file;
}

/* Whether this run has dumped to a file already. If not, it is added to the index. */
static inline int tracediff_is_listed(const char *name, const char *source, int line) {
    static FILE *index;
    char row[4096];
    if (!index) index = tracediff_open("tracediff.index", "w+");
    for (rewind(index); fgets(row, sizeof row, index);)
        if (!strncmp(row, name, strlen(name)) && row[strlen(name)] == '\t') return 1;
    fprintf(index, "%s\t%s:%d\n", name, source, line);
    fflush(index);
    return 0;
}

static inline void tracediff_dump(const char *name, int number, const float *values, size_t count,
                                  const char *source, int line) {
    char own[256];
    if (number < 0) snprintf(own, sizeof own, "%s.f32", name);
    else snprintf(own, sizeof own, "%s.%d.f32", name, number);
    FILE *file = tracediff_open(own, tracediff_is_listed(own, source, line) ? "ab" : "wb");
    if (fwrite(values, sizeof *values, count, file) != count || fclose(file)) perror(own), exit(1);
}

#endif
