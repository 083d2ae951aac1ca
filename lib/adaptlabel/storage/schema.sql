-- State format 3. Times are UTC. A mask is a zlib stream of uint8 in NIfTI order, and so carries zlib's checksum.
-- Tensors are in safetensors format, and `checksum` is their CRC-32.

-- The source model. `fingerprint` covers its weights. `folder` and `studies` are the last known locations.
-- `selected_classes`, `series_filter` and `added_classes` are JSON with the options that were last used.
CREATE TABLE model (
    name TEXT NOT NULL,
    fingerprint TEXT NOT NULL,
    folder TEXT NOT NULL,
    studies TEXT NOT NULL,
    selected_classes TEXT NOT NULL DEFAULT 'null',
    series_filter TEXT NOT NULL DEFAULT '{}',
    added_classes TEXT NOT NULL DEFAULT '[]'
);

-- The value that stands for each class in annotations, label revisions and served masks. It never changes, whatever
-- value the model gives the class.
CREATE TABLE classes (value INTEGER PRIMARY KEY, name TEXT NOT NULL UNIQUE);

-- A file that is replaced under the same case id (`name`) is another scan. `signature` is the file's, and is set only
-- for the scan that the case id last referred to. `grid` is JSON with the shape and the affine.
CREATE TABLE scans (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    name TEXT NOT NULL,
    fingerprint TEXT NOT NULL,
    signature TEXT,
    grid TEXT,
    UNIQUE (name, fingerprint)
);

-- Annotations, one row per request. `points` is a zlib stream of little-endian int32 differences between consecutive
-- points. `ends_round` marks where training took place. A correction leaves the case's predicted mask as it is, and
-- the region columns hold the voxels that its clicks were extended to. `reviewed_classes` is a JSON array of the
-- values of the classes that its author was served: its background is none of those, and may be any other class.
CREATE TABLE answers (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    scan INTEGER NOT NULL REFERENCES scans,
    expert TEXT NOT NULL,
    given TEXT NOT NULL DEFAULT (strftime('%Y-%m-%dT%H:%M:%fZ')),
    undone INTEGER NOT NULL DEFAULT 0,
    ends_round INTEGER NOT NULL DEFAULT 0,
    is_correction INTEGER NOT NULL DEFAULT 0,
    absent BLOB NOT NULL,
    points BLOB NOT NULL,
    labels BLOB NOT NULL,
    region_points BLOB,
    region_labels BLOB,
    reviewed_classes TEXT
);
CREATE INDEX answers_by_scan ON answers (scan, undone, expert);

-- The history of each scan's label. The newest row that is not 'rejected' is in force. A 'withdrawn' row has no mask.
-- The mask includes the annotations up to `last_answer`, and builds on a prediction of model `version`.
-- `reviewed_classes` is as in `answers`: the mask says nothing of a class that is neither there nor among its voxels.
CREATE TABLE label_revisions (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    scan INTEGER NOT NULL REFERENCES scans,
    kind TEXT NOT NULL,
    annotator TEXT NOT NULL,
    created_at TEXT NOT NULL DEFAULT (strftime('%Y-%m-%dT%H:%M:%fZ')),
    version INTEGER,
    last_answer INTEGER NOT NULL,
    mask BLOB,
    reviewed_classes TEXT
);
CREATE INDEX label_revisions_by_scan ON label_revisions (scan, kind);

-- Each case's file in labels/final, as last seen. `revision` is 0 if it holds none. `label_values` is JSON with the
-- model's labels at that time, and `error` says why the file could not be imported.
CREATE TABLE label_files (
    name TEXT PRIMARY KEY,
    scan INTEGER NOT NULL REFERENCES scans,
    revision INTEGER NOT NULL,
    signature TEXT NOT NULL DEFAULT '',
    digest TEXT NOT NULL DEFAULT '',
    label_values TEXT NOT NULL DEFAULT '{}',
    is_generated INTEGER NOT NULL DEFAULT 0,
    error TEXT NOT NULL DEFAULT ''
);

-- The scan that each annotator last opened under a case id, and the newest of its label revisions that they received.
-- It is the base of a change from a client that cannot name one.
CREATE TABLE label_views (
    name TEXT NOT NULL,
    annotator TEXT NOT NULL,
    scan INTEGER NOT NULL REFERENCES scans,
    revision INTEGER NOT NULL,
    PRIMARY KEY (name, annotator)
);

-- Labels that the archive has yet to receive. `due_at` is a Unix time, or NULL after a permanent error.
CREATE TABLE archive_queue (
    scan INTEGER PRIMARY KEY REFERENCES scans,
    revision INTEGER NOT NULL REFERENCES label_revisions,
    attempt_count INTEGER NOT NULL DEFAULT 0,
    due_at REAL DEFAULT 0,
    error TEXT NOT NULL DEFAULT ''
);

-- A method (`learner`) with one model configuration. Each lineage has its own versions.
CREATE TABLE lineages (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    learner TEXT NOT NULL,
    configuration TEXT NOT NULL,
    UNIQUE (learner, configuration)
);

-- Model versions. `before` is the version from which the work on `scan` began, and `unconsolidated` counts the cases
-- that replay has yet to include. `status` is JSON with what the method reported after a training round.
CREATE TABLE versions (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    lineage INTEGER NOT NULL REFERENCES lineages,
    made TEXT NOT NULL DEFAULT (strftime('%Y-%m-%dT%H:%M:%fZ')),
    cause TEXT NOT NULL,
    annotator TEXT NOT NULL DEFAULT '',
    scan INTEGER NOT NULL,
    before INTEGER NOT NULL,
    unconsolidated INTEGER NOT NULL,
    status TEXT NOT NULL DEFAULT '{}'
);
CREATE INDEX versions_by_lineage ON versions (lineage);

-- Training rounds: `version` learned the scan's annotations up to the id `through`, and `mask` resulted. A scan has at
-- most one current round. Earlier ones stay while a training set refers to them.
CREATE TABLE lessons (
    version INTEGER PRIMARY KEY REFERENCES versions,
    lineage INTEGER NOT NULL REFERENCES lineages,
    scan INTEGER NOT NULL REFERENCES scans,
    through INTEGER NOT NULL,
    is_current INTEGER NOT NULL,
    mask BLOB NOT NULL
);
CREATE INDEX lessons_by_scan ON lessons (lineage, scan, is_current, through);

-- The rounds that each restorable version replays.
CREATE TABLE training_sets (
    version INTEGER NOT NULL REFERENCES versions,
    lesson INTEGER NOT NULL REFERENCES lessons,
    PRIMARY KEY (version, lesson)
) WITHOUT ROWID;

-- The predicted mask under a scan's corrections, which training on those corrections must not change. `version` made
-- it from the annotations up to `through`.
CREATE TABLE pinned_masks (
    lineage INTEGER NOT NULL REFERENCES lineages,
    scan INTEGER NOT NULL REFERENCES scans,
    version INTEGER NOT NULL,
    through INTEGER NOT NULL,
    mask BLOB NOT NULL,
    PRIMARY KEY (lineage, scan)
);

-- Tensors, which are pruned: a version's shared state ('carried'), and the state of its scan ('own').
CREATE TABLE states (
    version INTEGER NOT NULL REFERENCES versions,
    kind TEXT NOT NULL,
    checksum INTEGER NOT NULL,
    tensors BLOB NOT NULL,
    PRIMARY KEY (version, kind)
);

-- Every mask that went to a client. `digest` is of the voxels as sent, and `mask_digest` of the mask without frames.
-- `mask` and the framed `questions` are kept for the newest rows only.
CREATE TABLE served (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    scan INTEGER NOT NULL REFERENCES scans,
    method TEXT NOT NULL,
    version INTEGER NOT NULL,
    digest TEXT NOT NULL,
    at TEXT NOT NULL DEFAULT (strftime('%Y-%m-%dT%H:%M:%fZ')),
    mask_digest TEXT NOT NULL,
    last_answer INTEGER NOT NULL,
    questions TEXT,
    mask BLOB,
    UNIQUE (scan, method, version, digest)
);
CREATE INDEX served_with_mask ON served (id) WHERE mask NOTNULL;

-- Augmentation policies: those of the scan with `fingerprint`, or with '' those that later scans start from.
CREATE TABLE policies (
    configuration TEXT NOT NULL,
    method TEXT NOT NULL,
    fingerprint TEXT NOT NULL,
    checksum INTEGER NOT NULL,
    tensors BLOB NOT NULL,
    PRIMARY KEY (configuration, method, fingerprint)
);

-- A cache of domain-shift scores, valid while the file's signature is `stamp`.
CREATE TABLE shifts (
    name TEXT PRIMARY KEY,
    configuration TEXT NOT NULL,
    stamp TEXT NOT NULL,
    score REAL NOT NULL,
    slices TEXT NOT NULL
);
