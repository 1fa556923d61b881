// A stand-in for Hadoop's libhdfs (hdfs.h), which keeps its files in the folder $MOCK_HDFS_ROOT.
// As in HDFS, a rename replaces nothing, times are in whole seconds, and a call that Java answers
// with false fails with EIO. While that folder is missing, every call fails as if the server were down.

#include <dirent.h>
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <string>
#include <vector>

namespace {

struct FileInfo {
  int kind;
  char* name;
  time_t modified;
  int64_t size;
  short replication;
  int64_t block_size;
  char* owner;
  char* group;
  short permissions;
  time_t accessed;
};

const std::string kServer = "hdfs://127.0.0.1:8020";
int connection;

std::string Local(const std::string& path) { return getenv("MOCK_HDFS_ROOT") + path; }

int Fail() {
  errno = EIO;
  return -1;
}

bool IsDown() { return access(Local("").c_str(), F_OK) != 0 && Fail(); }

bool Describe(const std::string& path, FileInfo* info) {
  struct stat status;
  if (stat(Local(path).c_str(), &status) != 0) {
    errno = ENOENT;
    return false;
  }
  bool is_folder = S_ISDIR(status.st_mode);
  *info = {is_folder ? 'D' : 'F', strdup((kServer + path).c_str()), status.st_mtime,
           is_folder ? 0 : status.st_size, 1, 128 << 20, const_cast<char*>("test"),
           const_cast<char*>("test"), 0755, status.st_atime};
  return true;
}

}  // namespace

extern "C" {

void* hdfsNewBuilder() { return &connection; }
void* hdfsBuilderConnect(void*) { return &connection; }
void hdfsBuilderSetNameNode(void*, const char*) {}
void hdfsBuilderSetNameNodePort(void*, uint16_t) {}
void hdfsBuilderSetUserName(void*, const char*) {}
void hdfsBuilderSetKerbTicketCachePath(void*, const char*) {}
void hdfsBuilderSetForceNewInstance(void*) {}
int hdfsBuilderConfSetStr(void*, const char*, const char*) { return 0; }
int hdfsDisconnect(void*) { return 0; }
int64_t hdfsGetCapacity(void*) { return Fail(); }
int64_t hdfsGetUsed(void*) { return Fail(); }
int hdfsChown(void*, const char*, const char*, const char*) { return Fail(); }
int hdfsChmod(void*, const char*, short) { return Fail(); }

char* hdfsGetWorkingDirectory(void*, char* buffer, size_t size) {
  return strncpy(buffer, (kServer + "/user/test").c_str(), size);
}

int hdfsExists(void*, const char* path) { return IsDown() ? -1 : access(Local(path).c_str(), F_OK); }

int hdfsCreateDirectory(void*, const char* path) {
  std::error_code error;
  if (IsDown()) return -1;
  std::filesystem::create_directories(Local(path), error);
  return error ? Fail() : 0;
}

int hdfsDelete(void*, const char* path, int recursive) {
  std::error_code error;
  if (IsDown()) return -1;
  bool is_done = recursive ? std::filesystem::remove_all(Local(path), error) > 0
                           : std::filesystem::remove(Local(path), error);
  return is_done && !error ? 0 : Fail();
}

int hdfsRename(void*, const char* source, const char* target) {
  if (IsDown() || access(Local(target).c_str(), F_OK) == 0) return Fail();
  return rename(Local(source).c_str(), Local(target).c_str()) == 0 ? 0 : Fail();
}

FileInfo* hdfsGetPathInfo(void*, const char* path) {
  FileInfo info;
  return IsDown() || !Describe(path, &info) ? nullptr : new FileInfo[1]{info};
}

FileInfo* hdfsListDirectory(void*, const char* path, int* count) {
  *count = 0;
  DIR* folder = IsDown() ? nullptr : opendir(Local(path).c_str());
  if (!folder) {
    if (errno == ENOTDIR) errno = ENOENT;
    return nullptr;
  }
  std::vector<FileInfo> found;
  std::string start = strcmp(path, "/") ? std::string(path) + "/" : "/";
  while (dirent* entry = readdir(folder)) {
    FileInfo info;
    std::string name = entry->d_name;
    if (name != "." && name != ".." && Describe(start + name, &info)) found.push_back(info);
  }
  closedir(folder);
  errno = 0;
  if (found.empty()) return nullptr;
  *count = found.size();
  FileInfo* infos = new FileInfo[*count];
  std::copy(found.begin(), found.end(), infos);
  return infos;
}

void hdfsFreeFileInfo(FileInfo* infos, int count) {
  for (int i = 0; i < count; ++i) free(infos[i].name);
  delete[] infos;
}

int* hdfsOpenFile(void* fs, const char* path, int flags, int, short, int32_t) {
  if (IsDown()) return nullptr;
  if (flags & O_WRONLY) {
    hdfsCreateDirectory(fs, std::filesystem::path(path).parent_path().c_str());
    flags |= O_CREAT | O_TRUNC;
  }
  int fd = open(Local(path).c_str(), flags, 0644);
  return fd < 0 ? nullptr : new int(fd);
}

int hdfsCloseFile(void*, int* file) {
  int result = close(*file);
  delete file;
  return result;
}

int hdfsFlush(void*, int*) { return 0; }
int hdfsSeek(void*, int* file, int64_t offset) { return lseek(*file, offset, SEEK_SET) < 0 ? -1 : 0; }
int64_t hdfsTell(void*, int* file) { return lseek(*file, 0, SEEK_CUR); }
int32_t hdfsRead(void*, int* file, void* data, int32_t size) { return read(*file, data, size); }
int32_t hdfsWrite(void*, int* file, const void* data, int32_t size) { return write(*file, data, size); }

int32_t hdfsPread(void*, int* file, int64_t offset, void* data, int32_t size) {
  return pread(*file, data, size, offset);
}

}  // extern "C"
